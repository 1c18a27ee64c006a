"""One view of a config's settings, whether it is a dict or an object, with the defaults of its model family.

A config file may leave a setting out, and transformers then takes it from the family's class. The tables hold the
defaults of transformers 5.27 that change a layout. tests/integration/transformers compares them with the classes.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import FormatError

# How many layers are dense at the start of a model whose config does not say. It is 0 for every other family.
_USUAL_DENSE_LAYERS = {
    family: count
    for count, families in {
        1: "afmoe axk1 axk2 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe exaone_moe glm4_moe glm4_moe_lite glm4v_moe "
        "hy_v3 hy_v4 hy_v4_vl kimi_linear laguna mimo_v2_flash minicpm5_moe mistral_large4 param2moe sarvam_mla "
        "sarvam_moe unlimited_ocr",
        2: "bailing_hybrid lfm2_moe",
        3: "beam deepseek_v3 deepseek_v32 glm5_next glm_moe_dsa kimi_k25 step3p5 step3p7",
    }.items()
    for family in families.split()
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "deepseek_v4": {"num_hash_layers": 3},
    "doge": {"is_moe": False},
    "dots3_note": {"first_k_dense_replace": 1},
    "flint": {"mlp_only_layers": [0, 1]},
    "gemma4": {"enable_moe_block": False},
    "inkling2_loop": {"loop_layer_index_start": 6, "loop_layer_index_end": 18, "loop_num_passes": 3},
    "jamba": {"expert_layer_period": 2, "expert_layer_offset": 1},
    "kolibri1_1": {"mlp_only_layers": [0, 1]},
    "longcat_flash": {"zero_expert_num": 256},
    "nllb-moe": {"is_encoder_decoder": True},
    "switch_transformers": {"is_encoder_decoder": True},
}


class Settings:
    def __init__(self, source: Any, outer_family: str = "") -> None:
        self._source = source
        model_type = _read(source, "model_type")
        self.family = model_type.removesuffix("_text") if model_type and isinstance(model_type, str) else outer_family

    @property
    def usual_dense_layers(self) -> int:
        return _USUAL_DENSE_LAYERS.get(self.family, 0)

    def get(self, key: str) -> Any:
        value = _read(self._source, key)
        if value is None:  # DBRX keeps the settings of its experts apart
            value = _read(_read(self._source, "ffn_config"), key)
        return _DEFAULTS.get(self.family, {}).get(key) if value is None else value

    def nested(self, key: str) -> "Settings":
        return Settings(self.get(key), self.family)

    def number(self, *keys: str) -> int:
        """The first of these settings that is neither absent nor 0, or else 0."""
        for key in keys:
            value = self._one_value(key)
            if value is not None and type(value) is not int:
                raise FormatError(f"config: {key} must be an integer, got {type(value).__name__}")
            if value:
                return value
        return 0

    def _one_value(self, key: str) -> Any:
        """Hunyuan lists a number once for each layer. ERNIE-VL lists it for text and then for images."""
        value = self.get(key)
        if not (value and isinstance(value, (list, tuple))):
            return value
        if self.family != "ernie4_5_vl_moe" and any(item != value[0] for item in value):
            raise FormatError(f"config: {key} differs between layers, and a layout has one value for all of them")
        return value[0]

    def required(self, *keys: str) -> int:
        value = self.number(*keys)
        if value < 1:
            raise FormatError(f"config: expected {keys[0]} above 0, got {self.get(keys[0])}")
        return value

    def listed(self, key: str) -> list[Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, (list, tuple)):
            raise FormatError(f"config: {key} must be a list, got {type(value).__name__}")
        return list(value or ())

    def layer_numbers(self, key: str) -> set[int]:
        """From a list, or from text such as "3,4,5"."""
        value = self.get(key)
        items = value.split(",") if isinstance(value, str) else self.listed(key)
        try:
            return {int(text) for item in items if (text := str(item).strip())}
        except ValueError:
            raise FormatError(f"config: {key} must list layers by their numbers") from None


def _read(source: Any, key: str) -> Any:
    return source.get(key) if isinstance(source, Mapping) else getattr(source, key, None)
