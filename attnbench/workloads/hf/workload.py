"""A transformers model as a workload."""

import inspect
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from attnbench.attention.backend import Backend
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call
from attnbench.config.data import DEFAULT_SEQ_LEN, DataSettings
from attnbench.config.workloads import HfSettings
from attnbench.data.batch import Batch, Batches, Converted, Split
from attnbench.data.sources import token_batches
from attnbench.data.user_batches import lengths_in
from attnbench.errors import InputError
from attnbench.workloads.hf.batches import WithImages, WithSpeech, for_text, images
from attnbench.workloads.hf.building import config_of, model_of, task_of, whole_task_of
from attnbench.workloads.hf.finding import checkpointing_switch
from attnbench.workloads.hf.interface import Interface
from attnbench.workloads.hf.padding import labels_read_padding
from attnbench.workloads.intercepted import InterceptedWorkload
from attnbench.workloads.model import pieces_by_labels

_KINDS_OF_INPUT = ("text", "vision", "audio", "video", "image", "speech")


class HfWorkload(InterceptedWorkload):
    may_run_unswapped = True

    @property
    def _settings(self) -> HfSettings:
        assert isinstance(self.config.model, HfSettings)
        return self.config.model

    @cached_property
    def _their_config(self) -> Any:
        return config_of(self._settings)

    @cached_property
    def _task(self) -> str:
        return task_of(self._settings, self._their_config)

    def build(self) -> nn.Module:
        with self.device:
            model = model_of(self._settings, self._their_config, self._task)
        self._default_attention = {
            module: module.config._attn_implementation
            for module in model.modules()
            if hasattr(module, "config") and hasattr(module.config, "_attn_implementation")
        }
        self._can_switch = model._can_set_attn_implementation()
        if self._task == "causal_lm" and model.loss_type is None:
            model.loss_type = "ForCausalLM"  # what it falls back to, with a warning that breaks the graph
        if self.config.train.checkpointing:
            if not (model.supports_gradient_checkpointing and (enable := checkpointing_switch(model))):
                raise InputError(f"{type(model).__name__} does not support it", key="train.checkpointing")
            enable({"use_reentrant": False})
        self.interface = Interface(model, self.router)
        self.intercept(True)
        packable = "position_ids" in inspect.signature(model.forward).parameters and not model.config.is_encoder_decoder
        if self.config.data.batching == "packed" and not packable:
            raise InputError(f"{type(model).__name__} cannot be told where packed documents start", key="data.batching")
        return model  # type: ignore[no-any-return]

    def use(self, backend: Backend) -> None:
        super().use(backend)
        # The reference does not rely on our reading of the model's masks.
        self.interface.literal = backend.name == Oracle.name

    def intercept(self, on: bool) -> None:
        for module, default in self._default_attention.items():
            module.config._attn_implementation = self.interface.name if on and self._can_switch else default

    def calls_as_written(self) -> list[Call]:
        """transformers hands SDPA and its eager attention every pattern but the causal one as a mask tensor."""
        calls = super().calls_as_written()
        if not set(self._default_attention.values()) <= {"sdpa", "eager"}:
            return calls
        return [replace(x, visible_share=x.visible_share or 1.0) if x.problem.needs_mask else x for x in calls]

    def why_another_function(self) -> str | None:
        runs_their_sdpa = self._as_is and "sdpa" in self._default_attention.values()
        if runs_their_sdpa and any(x.pattern.softcap for x in self.problems()):
            return "transformers' SDPA leaves this model's soft cap out"
        return None

    def notes_on_calls(self) -> list[str]:
        if self._as_is or not any(x.batching == "padded" and not x.needs_mask for x in self.problems()):
            return []
        return [
            "transformers would hand SDPA a dense mask for this padding, which rules out its flash kernel. A backend "
            "gets the lengths instead. attention=as_is times the model as transformers runs it."
        ]

    def unmeasured_part(self) -> str | None:
        whole = config_of(self._settings)  # building a model changes its config
        if self._task == whole_task_of(whole):
            return None
        if whole.is_encoder_decoder and self._task != "seq2seq":
            return "its encoder" if self._task == "causal_lm" else "its decoder"
        if self.config.data.own:
            return None
        towers = [name.removesuffix("_config") for name in whole.sub_configs if getattr(whole, name, None) is not None]
        used = "vision" if self._task == "image_classification" else "text"
        unused = [name for name in towers if name != used and any(kind in name for kind in _KINDS_OF_INPUT)]
        return f"its {' and '.join(unused)} {'tower' if len(unused) == 1 else 'towers'}" if unused else None

    def documents(self, batch: Batch) -> Lengths | None:
        lengths = lengths_in(batch.tensors) if self.config.data.own else batch.lengths
        if self.config.data.own and labels_read_padding(batch.tensors, shifted=self._task == "causal_lm"):
            lengths = None  # only a mask tensor says what those positions hold
        self.interface.told = self.interface.knows_documents and lengths is not None
        return lengths if self.interface.told else None

    def pieces(self, batch: Batch) -> list[tuple[Batch, float]] | None:
        # A router's balancing loss is no mean over labels.
        balanced = getattr(self._their_config, "output_router_logits", False)
        return None if self.config.data.own or balanced else pieces_by_labels(batch)

    def built_in_batches(self, seed: int, split: Split | None = None) -> Batches:
        data = self.config.data
        if self._task == "image_classification":
            return self._images(seed)
        text = self._their_config.get_text_config()
        positions = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
        if positions and not getattr(text, "rope_parameters", None) and (data.seq_len or 0) > positions:
            raise InputError(
                f"{text.model_type} has {positions} positions, and a row has {data.seq_len}", key="data.seq_len"
            )
        source = token_batches(
            data, text.vocab_size, "masked" if self._task == "masked_lm" else "next", seed, self.data_cache, split
        )
        if self._task == "speech_seq2seq":
            return Converted(source, WithSpeech(self._their_config, data.rows, seed, self.device))
        if self._task == "image_text_to_text":
            return Converted(source, WithImages(self.module, data, seed, self.device))
        return Converted(source, partial(for_text, task=self._task))

    def _images(self, seed: int) -> Batches:
        data, config = self.config.data, self._their_config
        plain = DataSettings(seq_len=DEFAULT_SEQ_LEN)
        for key in ("name", "seq_len", "batching"):
            if getattr(data, key) != getattr(plain, key):
                raise InputError(
                    "an image model gets generated images, as large as model.args.image_size", key=f"data.{key}"
                )
        vision = getattr(config, "vision_config", config)
        sizes = (getattr(vision, "image_size", 224), getattr(vision, "patch_size", 16))
        (height, width), (high, wide) = ((size, size) if isinstance(size, int) else size for size in sizes)
        shape = (data.rows, vision.num_channels, height, width)
        return images(shape, config.num_labels, (height // high) * (width // wide), seed, self.device.type == "cuda")

    def batch_in_words(self) -> str | None:
        besides = {"speech_seq2seq": "a clip of sound", "image_text_to_text": "an image"}.get(self._task)
        if besides and not (data := self.config.data).own:
            return f"{data.rows} × {data.seq_len} tokens of {data.name}, each row with {besides}"
        if self._task != "image_classification" or self.config.data.own:
            return None
        return f"{self.config.data.rows} images of {self._first.batch.lengths.width} patches"

    def why_no_call(self) -> str:
        return (
            f"{self._their_config.model_type} does not use transformers' AttentionInterface, so it only runs as_is. "
            "Build it in a function of your own file: there SDPA calls and written-out attention are swapped"
        )
