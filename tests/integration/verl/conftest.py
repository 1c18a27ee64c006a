import verl_on_cpu  # noqa: F401  # isort: skip  (it must come before the rest of verl)

import pytest
from tiny import END, tiny_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(259)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token=str(END)).save_pretrained(folder)
    return folder
