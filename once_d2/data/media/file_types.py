"""Which files are images and videos."""

import os
from pathlib import Path

IMAGE_SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".j2c", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpf", ".jpg", ".jpx", ".mpo", ".pbm", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff"),
    ".webp",
}
VIDEO_SUFFIXES = {
    *(".264", ".265", ".3g2", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".flv", ".h264", ".h265"),
    *(".hevc", ".ivf", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpe"),
    *(".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
# Most are TIFF containers, whose first page is only a preview.
CAMERA_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"}
UNSUPPORTED_IMAGE_SUFFIXES = CAMERA_RAW_SUFFIXES | {
    *(".czi", ".dcm", ".dds", ".eps", ".exr", ".fit", ".fits", ".hdr", ".ico", ".jxl", ".jxr", ".nd2", ".pam"),
    *(".pcx", ".psd", ".qoi", ".ras", ".sgi", ".svg", ".tga", ".xcf"),
}

_TYPESCRIPT_SUFFIXES = (".mts", ".ts")


def is_video(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _TYPESCRIPT_SUFFIXES and os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            return b"\0" in file.read(4096)  # Source code has no null byte.
    return suffix in VIDEO_SUFFIXES
