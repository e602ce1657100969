import pytest

from larm.common.config import LoraConfig
from larm.common.errors import UserError
from larm.models.loading import find_model, load_model
from tests.support import make_model, save_tiny_model


@pytest.mark.parametrize(
    ("name", "words"),
    [("./no/such/folder", "no folder"), ("nobody/no-model", "local folder"), (".", "config.json")],
)
def test_a_missing_model_is_explained(name, words):
    with pytest.raises(UserError, match=words):
        find_model(name)


def test_a_model_saved_without_its_tokenizer(tmp_path):
    make_model().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=str(tmp_path)):
        find_model(str(tmp_path))


def test_weights_that_were_cut_short(tmp_path):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    with pytest.raises(UserError, match="Cannot load the model"):
        load_model(find_model(str(tmp_path)))


def test_lora_on_a_layer_that_does_not_exist(tiny_model):
    with pytest.raises(UserError, match="target_modules"):
        load_model(find_model(str(tiny_model)), lora=LoraConfig(rank=2, target_modules=["nope"]))
