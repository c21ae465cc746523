from setuptools import find_packages, setup

setup(
    name="once_d2",
    version="0.1.0",
    description="Incremental few-shot object detection for Detectron2",
    license="Apache-2.0",
    python_requires=">=3.13",
    packages=find_packages(include=["once_d2", "once_d2.*", "once_d2_cli", "once_d2_cli.*"]),
    # model_zoo/configs links to the top-level configs/, so the whole tree lands in the wheel.
    package_data={
        "once_d2.model_zoo": ["configs/**/*.yaml", "weights/*.safetensors", "cards/*.md", "models.toml"],
        "once_d2.web": ["static/*"],
        "once_d2_cli.commands": ["coins.png"],
    },
    # detectron2 is left out: it has no PyPI release, and its metadata pins a 2021 beta of black.
    install_requires=[
        "filelock",
        "imagecodecs",
        "matplotlib",
        "numpy",
        "pillow>=10.1",
        "platformdirs",
        "pycocotools>=2.0.11",
        "pydantic>=2.14",
        "pyyaml",
        "safetensors",
        "scipy",
        "tabulate",
        "tensorboard",
        "tifffile",
        "timm>=1.0.22",
        "torch>=2.9,<2.16",  # 2.16 has no torch.jit.script, which fvcore calls on import.
        "torchvision",
        "tqdm",
    ],
    extras_require={
        "annotate": ["transformers>=5"],
        "export": ["onnx", "onnxscript>=0.7"],
        "fast": ["openvino>=2026.5"],
        "heic": ["pillow-heif>=1.8"],  # Not required: its wheels bundle x265, which is under the GPL.
        "masks": ["contourpy", "shapely>=2.1", "transformers>=5"],
        "notebook": ["pandas>=3", "supervision>=0.34"],
        "serve": ["fastapi>=0.115", "uvicorn"],
        "video": ["av>=19.2", "supervision>=0.34", "trackers>=2.6.1,<3"],
    },
    entry_points={"console_scripts": ["once=once_d2_cli.main:main"]},
)
