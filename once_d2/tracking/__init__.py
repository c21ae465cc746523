"""Following objects through a video, and counting them. This package needs the `video` extra."""

from once_d2.results.frames import FrameResult, write_coco, write_mot

from .tracker import Tracker

__all__ = ["FrameResult", "Tracker", "write_coco", "write_mot"]
