name: once_d2
channels:
  - conda-forge
dependencies:
  - python=3.13  # See docs/deployment.md#python-and-library-versions.
  - pip
  - detectron2=0.6
  - pytorch>=2.9,<2.16
  - torchvision
  - fvcore
  - pycocotools>=2.0.11
  - py-opencv * headless*
  - safetensors
  - scipy
  - tabulate
  - tqdm
  - filelock
  # PyPI has later releases of these than conda-forge.
  - pip:
      - av>=19.2
      - fastapi>=0.115
      - imagecodecs
      - onnx>=1.24
      - onnxscript>=0.7
      - openvino>=2026.5
      - pandas>=3
      - pillow-heif>=1.8,<1.9  # Later ones would replace conda-forge's Pillow 12.
      - platformdirs
      - pydantic>=2.14
      - shapely>=2.1
      - supervision>=0.34
      - tifffile
      - timm>=1.0.22
      - trackers>=2.6.1,<3
      - transformers>=5
      - uvicorn
      # Development
      - httpx
      - hypothesis
      - import-linter
      - mypy
      - onnxruntime
      - playwright
      - pytest
      - pytest-xdist
      - ruff
      - ultralytics>=8.4  # Only for the test that loads exported datasets. It is under the AGPL.
