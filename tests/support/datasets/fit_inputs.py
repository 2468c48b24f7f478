"""Build the argument of a text method's fit function."""

from tda.detectors.detector import TrainingDataHashes
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.text_data import TokenizedInputs
from tda.detectors.scope import DetectorScope


def make_tokenized_inputs(
    tokenizer, train, validation, settings, work_directory, on_step, inputs_class=TokenizedInputs, **fields
):
    return inputs_class(
        scope=DetectorScope(1),
        seen=TrainingDataHashes(),
        seed=0,
        train=train,
        validation=validation,
        tokenizer=tokenizer,
        settings=settings,
        cache=StageCache(str(work_directory)),
        on_step=on_step,
        **fields,
    )
