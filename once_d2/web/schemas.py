"""Request and response bodies. Boxes and points are in pixels of the upright image."""

from typing import Annotated

from pydantic import BaseModel, Field

from .labeling.operations import Operation

Box = tuple[float, float, float, float]
Point = tuple[float, float, float]


class Boxes(BaseModel):
    name: str
    image: str = Field(description="as GET /api/images names it")
    boxes: list[Box] = Field(description="x0, y0, x1, y1")


class KeypointExample(BaseModel):
    name: str
    image: str
    box: Box
    points: list[Point] = Field(description="x, y and visibility: 0 unlabeled, 1 occluded, 2 visible")
    point_names: list[str] | None = None


class ClassSummary(BaseModel):
    name: str
    examples: int
    points: list[str]


class Classes(BaseModel):
    classes: list[ClassSummary]
    revision: int = Field(description="increases whenever the classes change")
    default_threshold: float
    can_undo: bool


class Edit(BaseModel):
    operations: list[Annotated[Operation, Field(discriminator="type")]] = Field(description="all are applied, or none")
    description: str = Field("Edit", max_length=500, description="shown for undo and redo")
    image: str | None = Field(None, max_length=4096, description="the image to show on undo and redo")
