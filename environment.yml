# conda env create -f environment.yml, from the repository's root. With an NVIDIA card, add cupy.
name: nnkernels
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - numba>=0.61
  - numpy>=2.0
  - scikit-learn>=1.6
  - scipy>=1.13
  - pip
  - pip:
      - -e .[book,test]
