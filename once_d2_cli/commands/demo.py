"""`once demo`"""

import argparse
import time
from pathlib import Path

from once_d2.data.media.images import load_pil_image
from once_d2.detector import Detector
from once_d2.results.drawing import draw_detections
from once_d2.results.saving import get_image_format, save_image
from once_d2.utils.files import check_output_file

# Greek coins from Pompeii: Brooklyn Museum, no known copyright restrictions, as distributed by scikit-image.
IMAGE_PATH = Path(__file__).with_name("coins.png")
EXAMPLE_BOXES = [[132, 28, 179, 74], [245, 96, 296, 144], [18, 233, 75, 289]]


def run(args: argparse.Namespace) -> None:
    check_output_file(args.output)
    get_image_format(args.output)
    detector = Detector.load(args.model, device=args.device)
    image = load_pil_image(IMAGE_PATH)
    start_time = time.perf_counter()
    detector.enroll("coin", [(image, EXAMPLE_BOXES)])
    enrolled_time = time.perf_counter()
    detections = detector.detect(image)
    print(f"Enrolled 'coin' from {len(EXAMPLE_BOXES)} boxes in {enrolled_time - start_time:.2f} s.")
    print(f"Found {len(detections)} coins in {time.perf_counter() - enrolled_time:.2f} s.")
    save_image(draw_detections(image, detections, detector.class_names, examples=EXAMPLE_BOXES), args.output)
    print(f"Saved to {args.output.resolve()} (the examples are boxed in white).")
