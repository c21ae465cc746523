"""DeepFashion2 (Ge et al., CVPR 2019), and the ONCE paper's split of its 294 keypoints."""

from pathlib import Path

from detectron2.structures import BoxMode

from ..dataset import Dataset
from ..keypoints import make_keypoint_names
from ..labels.building import DatasetBuilder, add_error_context, parse_number, read_json

# Categories 1 to 13, with the OKS sigma of each keypoint in units of 0.0001, as the benchmark's evaluation has them.
_SIGMAS = {
    "short sleeve top": "120 158 169 165 169 158 298 329 321 323 340 388 452 574 492 352 492 574 452 388 340 "
    "323 321 329 298",
    "long sleeve top": "194 170 185 193 185 170 286 471 547 526 430 392 513 566 509 564 542 604 599 520 599 "
    "604 542 564 509 566 513 392 430 526 547 471 286",
    "short sleeve outwear": "74 85 165 248 165 85 156 231 296 137 195 250 347 380 257 370 257 380 347 250 195 137 "
    "296 231 156 248 469 632 370 469 632",
    "long sleeve outwear": "137 153 243 377 243 153 203 366 467 433 393 329 418 477 399 331 420 492 436 478 436 "
    "492 420 331 399 477 418 329 393 433 467 366 203 377 645 573 478 645 573",
    "vest": "352 158 210 214 210 158 196 500 489 404 401 404 489 500 196",
    "sling": "276 548 283 204 283 548 369 726 677 640 251 640 677 726 369",
    "shorts": "308 216 308 506 494 463 477 463 494 506",
    "trousers": "275 202 275 651 451 350 280 392 362 392 280 350 451 651",
    "skirt": "253 195 253 513 543 415 543 513",
    "short sleeve dress": "153 230 167 145 167 230 332 391 391 396 440 452 498 514 585 655 635 602 635 655 585 "
    "514 498 452 440 396 391 391 332",
    "long sleeve dress": "121 134 158 162 158 134 246 406 470 404 463 466 435 499 455 440 411 490 576 685 618 "
    "483 618 685 576 490 411 440 486 499 435 466 463 404 470 406 246",
    "vest dress": "116 167 160 180 160 167 196 385 421 497 562 528 428 528 562 497 421 385 196",
    "sling dress": "244 297 244 208 244 297 173 616 659 712 707 685 339 685 707 712 659 616 173",
}
CATEGORIES = list(_SIGMAS)

# The paper gives only the counts 153, 95 and 46. These categories are the likeliest to add up to them.
NOVEL = ["short sleeve outwear", "sling"]
VALIDATION = ["long sleeve outwear", "long sleeve dress", "sling dress"]
BASE = [name for name in CATEGORIES if name not in NOVEL + VALIDATION]


def read_deepfashion2(directory: Path) -> Dataset:
    """Read the split in `directory`, which contains image/ and annos/."""
    builder = DatasetBuilder(directory, BoxMode.XYXY_ABS, "each bounding_box as x1, y1, x2, y2 in pixels")
    for index, (name, sigma_text) in enumerate(_SIGMAS.items(), 1):
        sigmas = [int(sigma) / 10_000 for sigma in sigma_text.split()]
        builder.add_class(name, id=index, keypoints=make_keypoint_names(len(sigmas)), sigmas=sigmas)
    names = dict(enumerate(CATEGORIES, 1))
    for path in sorted(path for path in (directory / "annos").iterdir() if path.match("[!.]*.json")):
        content = read_json(path)
        record = builder.add_image(directory / "image" / f"{path.stem}.jpg", image_id=path.stem)
        with add_error_context(f"{path} is not a valid DeepFashion2 file"):
            for item in (value for key, value in content.items() if key not in ("source", "pair_id")):
                keypoints = [parse_number(value) for value in item.get("landmarks") or ()]
                builder.add_box(record, names[item["category_id"]], item["bounding_box"], keypoints=keypoints)
    return builder.finish()
