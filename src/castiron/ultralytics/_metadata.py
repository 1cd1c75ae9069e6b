"""What Ultralytics needs to know of a compiled network, besides its labels and preprocessing."""

import importlib.util
from dataclasses import dataclass

from castiron._support.errors import Error
from castiron._support.shell import join_command
from castiron.vision._attached import Attached


@dataclass(frozen=True)
class Metadata(Attached):
    """The fields have Ultralytics' own names, where it has one."""

    NAME = "ultralytics.json"

    task: str
    head: str  # the class of the last layer
    stride: int  # each side of an image is a multiple of it
    imgsz: tuple[int, int]  # the height and width that `predict` uses unless it is told otherwise
    end2end: bool = False  # the results need no NMS
    has_end2end_head: bool = False  # the model has one, whether or not it was compiled
    max_det: int = 300  # this and `agnostic_nms` are part of the code if `end2end` is set
    agnostic_nms: bool = False
    single_cls: bool = False
    kpt_shape: tuple[int, ...] | None = None

    @property
    def is_detr(self) -> bool:
        return self.head == "RTDETRDecoder"

    def __str__(self) -> str:
        facts = [f"task {self.task}", f"stride {self.stride}", "imgsz {}x{}".format(*self.imgsz)]
        if self.kpt_shape:
            facts.append(f"keypoints {list(self.kpt_shape)}")
        if self.end2end:
            facts.append(f"end-to-end, with at most {self.max_det} objects")
        return ", ".join(facts)


def require_ultralytics(job: str, error: type[Error]) -> None:
    """It is under the AGPL, so users install it themselves."""
    if importlib.util.find_spec("ultralytics") is None:
        wanted = join_command(["ultralytics>=8.4"])
        raise error(f"{job} needs ultralytics. Run: pip install {wanted}")
