# A CUDA workstation, with the tools for `make gpu-check`:
#   conda env create -f environment.yml && conda activate gpukmeans
#   pip install --no-deps --editable .
name: gpukmeans
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - joblib>=1.2
  - llvmlite>=0.44
  - narwhals>=2.0
  - numba>=0.61,<0.69
  - numpy>=2.0
  - psutil>=5.9
  - scikit-learn>=1.6
  - scipy>=1.13
  - threadpoolctl>=3.1
  - tqdm>=4.66
  # GPU
  - cuda-version>=12
  - cupy>=14
  - ml_dtypes
  - triton>=3.6,<3.10
  # Several GPUs or machines
  - dask>=2025.5.1
  # Plots, tests and benchmarks
  - cuda-sanitizer-api
  - make
  - matplotlib-base>=3.8.4
  - pandas
  - pillow
  - polars
  - pyarrow
  - pytest
