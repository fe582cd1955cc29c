from nnkernels.cli import app

app(prog_name="nnkernels")
