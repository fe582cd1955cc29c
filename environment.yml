# conda env create -f environment.yml, from the repository's root. With an NVIDIA GPU, add cupy.
name: nnkernels
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - numba>=0.61
  - numpy>=2.0
  - scikit-learn>=1.7
  - scipy>=1.15
  - dask-core>=2025.1
  - distributed>=2025.1
  - zarr>=3.1.3
  - pip
  - pip:
      - -e .[book,test]
