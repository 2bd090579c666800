"""What a rank answers in place of a value, if the expression raises."""

import traceback

from nbdist.errors import Error
from nbdist.rank.shell import tracebacks
from nbdist.values.look import Look


def failed(error: BaseException) -> Look:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    in_model = any("/torch/distributed/fsdp/" in e or "/torch/nn/" in e for e in files)
    return Look(error=describe_error(error), cut_a_pass=in_model)


def describe_error(error: BaseException) -> str:
    failure = tracebacks.describe(error, "")
    text = failure.message[:1000]
    if not isinstance(error, Error):
        text = f"{failure.name}: {text}" if text else failure.name
    return f"{text} ({failure.where})" if failure.where else text
