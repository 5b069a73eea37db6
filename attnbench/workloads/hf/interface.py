"""Plugs a router into transformers' AttentionInterface, keeping what the model's masks say."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.masking_utils import eager_mask, sdpa_mask

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.lazy_tensor import LazyTensor
from attnbench.attention.intercept.router import BatchPlans, Router, pattern_of_call
from attnbench.attention.intercept.tensor_masks import attend_with_tensor
from attnbench.data.user_batches import lengths_in
from attnbench.workloads.hf.padding import Padding, as_eager_masks

# Tensors that models pass along and their own eager attention does not read.
_PASSED_ALONG = frozenset(
    {"position_ids", "cache_position", "num_items_in_batch", "labels", "shift_labels", "token_type_ids", "seq_idx"}
    | {"encoder_hidden_states", "encoder_attention_mask", "cu_seq_lens_q", "cu_seq_lens_k"}
)
_NEVER_SKIPPED: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_numbers = count()


class Described(LazyTensor):
    """Travels to the layers in place of a mask tensor. A model that reads it gets transformers' own tensor."""

    def __init__(
        self, pattern: dict[str, Any], mask: Tensor | None, documents: BatchPlans | None, real: Tensor | None = None
    ) -> None:
        self.pattern, self.mask, self.documents = pattern, mask, documents  # the first holds fields of a Pattern
        self.real = real  # [rows, tokens], where the other queries are to give zeros
        self.make: Callable[[], Tensor] | None = None  # until it has been read

    def tensor(self) -> Tensor:
        if self.make:  # the model may change it in place, so from here on only the tensor counts
            packed = self.documents is not None and self.documents.packed
            self.pattern, self.mask, self.documents = {}, self.make(), self.documents if packed else None
            self.real = self.make = None
        assert self.mask is not None
        return self.mask


class Interface:
    def __init__(self, model: PreTrainedModel, router: Router) -> None:
        self.router = router
        self.knows_documents = has_one_sequence(model)
        self.told = False  # whether the router has this forward pass's padding and packing
        self.literal = False  # take every mask as transformers computes it, as the check's reference does
        self._their_attention = str(model.config._attn_implementation)
        self._has_sinks = any(hasattr(module, "sinks") for module in model.modules())
        self._padding: Padding | None = None  # of this forward pass, under `follow`, if the backend gets it as lengths
        self._leaves_padding_undefined = False
        # A name with `flash` or `sdpa` in it would be taken for one of theirs.
        self.name = f"attnbench_{next(_numbers)}"
        AttentionInterface.register(self.name, self.attend)
        AttentionMaskInterface.register(self.name, self._readable)
        # `set_attn_implementation` misses copies of the config, such as T5's stacks hold.
        for module in model.modules():
            if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                config._attn_implementation = self.name  # type: ignore[union-attr]

    def _readable(self, **given: Any) -> Described:
        described = self.describe(**given)
        theirs: Any = eager_mask if self._their_attention == "eager" else sdpa_mask
        described.make = partial(theirs, **given | _NEVER_SKIPPED)
        return described

    def describe(
        self, *, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, **given: Any
    ) -> Described:
        documents, size = self.router.documents, given.get("local_size")
        causal = "allow_is_bidirectional_skip" not in given
        untold_padding = attention_mask is not None and not self.told and (causal or size is not None)
        if self.literal or untold_padding or not self._is_plain(mask_function, given):
            mask = self._their_mask(mask_function, attention_mask, given)
            # Not all of their masks keep packed documents apart.
            packed = documents is not None and documents.packed and documents.shape[2] == given["kv_length"]
            return Described({}, mask, documents if packed else None)
        pattern: dict[str, Any] = {"causal": causal}
        if _is_chunked(given):
            pattern["chunk"] = size
        elif size is not None:
            pattern["window"] = size if causal else size + 1
        if self._padding and self._padding.holds_zeros(self._their_attention, causal=causal):
            return Described(pattern, None, documents, self._padding.real)
        self._leaves_padding_undefined = True
        if attention_mask is None or self.told:
            return Described(pattern, None, documents)
        return Described(pattern, attention_mask[:, None, None, :], None)

    def _their_mask(self, function: Callable[..., Any], real: Tensor | None, given: dict[str, Any]) -> Tensor:
        mask: Any = sdpa_mask(mask_function=function, attention_mask=real, **given | _NEVER_SKIPPED)
        # A sink takes all the weight of a query that sees no key, however its keys are hidden.
        if real is not None and self._their_attention == "eager" and not self._has_sinks:
            return as_eager_masks(mask, given["dtype"])
        return mask  # type: ignore[no-any-return]

    def _is_plain(self, mask_function: Callable[..., Any], given: dict[str, Any]) -> bool:
        """Whether it is causal or full, with at most a window or chunks, and the documents that the router has."""
        offsets = (given.get("q_offset", 0), given.get("kv_offset", 0))
        if given.get("use_vmap") or any(isinstance(offset, Tensor) or offset for offset in offsets):
            return False
        if mask_function.__name__ in ("causal_mask_function", "bidirectional_mask_function"):
            return given["q_length"] == given["kv_length"] or mask_function.__name__ != "causal_mask_function"
        # Older releases count a packed document's chunks from the start of the row.
        unlike_ours = _is_chunked(given) and not hasattr(masking_utils, "remap_positions_for_packed_sequence")
        return self.told and mask_function.__name__ == "and_mask" and not unlike_ours

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Described | Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        position_bias: Tensor | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        _refuse_what_would_be_lost(others)
        if isinstance(attention_mask, Described):
            given = attention_mask
        elif attention_mask is None and query.shape[2] > 1:
            causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            given = Described({"causal": causal}, None, None)
        else:
            given = Described({}, attention_mask, None)
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        pattern = pattern_of_call(
            **given.pattern, scale=scaling, dropout=dropout, softcap=softcap or None, sinks=s_aux is not None
        )
        output = attend_with_tensor(
            self.router, q, k, v, given.mask, pattern, sinks=s_aux, bias=position_bias, documents=given.documents
        )
        if given.real is not None:
            output = output.masked_fill(~given.real[..., None, None], 0)
        return output.contiguous(), None

    def follow(self, model: PreTrainedModel) -> None:
        """Tell the router of each batch as the model gets it."""
        names = list(inspect.signature(model.base_model.forward).parameters)

        @torch.compiler.disable(reason="attention is planned on the host for each batch's lengths")  # type: ignore[untyped-decorator]
        def before(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            inputs = dict(zip(names, arguments, strict=False)) | named
            lengths, mask = lengths_in(inputs), inputs.get("attention_mask")
            self._padding, self._leaves_padding_undefined = None, False
            if lengths is not None and mask is not None and lengths.batching != "fixed":
                # Only the script knows whether it reads padded positions, and a mask tensor gets those right too.
                if self.router.takes_masks(mask.device) and "flash" not in self._their_attention:
                    lengths = None
                else:
                    self._padding = Padding(mask != 0, lengths.batching == "packed" and lengths.tokens == lengths.slots)
            self.told = lengths is not None
            self.router.begin(lengths)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def after(module: nn.Module, arguments: Any, outputs: Any) -> None:
            if self._padding and self._leaves_padding_undefined:
                self._padding.stop_if_read(outputs, self.router.backend.name)
            self.told, self._padding = False, None
            self.router.begin(None)

        if self.knows_documents:
            model.base_model.register_forward_pre_hook(before, with_kwargs=True)
            model.base_model.register_forward_hook(after, always_call=True)


def _is_chunked(given: dict[str, Any]) -> bool:
    size = given.get("local_size")
    return size is not None and size == getattr(given["config"], "attention_chunk_size", None)


def has_one_sequence(model: PreTrainedModel) -> bool:
    """Whether all of its attention runs over the tokens that `attention_mask` describes."""
    config = model.config
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False) or config.sub_configs:
        return False
    # A mask of blocks cannot be told from one of documents, once transformers has combined them.
    try:
        source, names = inspect.getsource(type(model.base_model)), vars(sys.modules[type(model.base_model).__module__])
        helpers = [x for name, x in names.items() if inspect.isfunction(x) and f"{name}(" in source]
        own = [inspect.getsource(x) for x in helpers if x.__module__ == type(model.base_model).__module__]
    except (OSError, TypeError):
        return False
    return not any("block_sequence_ids" in text for text in (source, *own))


def _refuse_what_would_be_lost(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is None or name in _PASSED_ALONG:
            continue
        if isinstance(value, Tensor) or (name == "output_attentions" and value):
            raise UnavailableError("unsupported", f"this model's attention has `{name}`, which no backend computes")
