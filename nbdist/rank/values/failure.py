"""What a rank answers in place of a value, if the expression raises."""

import traceback

from nbdist.rank.values.show import describe_error
from nbdist.values.look import Look


def failed(error: BaseException) -> Look:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    in_model = any("/torch/distributed/fsdp/" in e or "/torch/nn/" in e for e in files)
    return Look(error=describe_error(error), cut_a_pass=in_model)
