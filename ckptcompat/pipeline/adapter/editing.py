"""Puts an adapter's tensors and updates into one state dict, and grades what that does."""

from collections import OrderedDict
from dataclasses import replace
from typing import Any

from ckptcompat.core.conversions import ADAPTER
from ckptcompat.core.dtypes import DTYPES, DType
from ckptcompat.core.keys import is_below, join, layer_of, leaf_of
from ckptcompat.core.options import spell
from ckptcompat.core.reports import Change, Grade
from ckptcompat.core.text import count
from ckptcompat.core.tree import StoredTensor, Tensor
from ckptcompat.engine.draft import DictDraft
from ckptcompat.pipeline.adapter.config import WITH_PEFT
from ckptcompat.pipeline.adapter.orientation import orientations
from ckptcompat.pipeline.adapter.placing import Placement
from ckptcompat.pipeline.adapter.reading import Adapter, mismatch
from ckptcompat.pipeline.adapter.ties import Recipe, alike, tied_groups
from ckptcompat.pipeline.adapter.updates import Update, merged, transposed
from ckptcompat.tensors.lazy import is_real

# What transformers calls the embedding of tokens, to which an output layer may be tied.
_VOCABULARIES = "embed_tokens", "wte", "word_embeddings", "embed_in", "shared", "tok_embeddings"
_UNTIE = "Load it into a model that does not tie them; in transformers, set tie_word_embeddings to false."


class Editor:
    """Merges into the node of `draft`, of which only the path and the model are used besides."""

    def __init__(self, adapter: Adapter, placement: Placement, draft: DictDraft, dtype: DType | None) -> None:
        self.adapter, self.placement, self.draft, self.dtype = adapter, placement, draft, dtype
        self.changes: list[Change] = []
        self.base = draft.node | {key: draft.node[stored] for key, stored in placement.restored.items()}
        self.keys = placement.keys | {name: placement.shift(name) for name in placement.added}
        self.added = [self.keys[name] for name in placement.added]
        entries = draft.model.entries if draft.model else {}
        self.model_ties = {key: entries[new].tie for key, new in placement.renamed.items() if new in entries}
        self.recipes: dict[str, Recipe] = {}

    def merge(self) -> list[Change]:
        self._check_types()
        groups = tied_groups(self.base, self.model_ties)
        self._take_whole_tensors(groups)
        self._take_updates()
        results = self._results(groups)
        self._report(results)
        self.draft.node.update({k: v for k, v in results.items() if k not in self.placement.restored})
        self._add_prefix()
        return self.changes

    def _note(self, grade: Grade, message: str, keys: Any, hint: str = "") -> None:
        if keys := tuple(keys):
            self.changes.append(Change(ADAPTER.id, grade, message, self.draft.name, keys, hint))

    def _check_types(self) -> None:
        whole = self.adapter.replacements | self.adapter.copies
        odd = []
        for name, key in self.keys.items():
            new = whole.get(name)
            old: Any = self.base.get(key, new)
            is_same_type = new and new.dtype == old.dtype and name not in self.placement.weights.values()
            if not (
                isinstance(old, StoredTensor) and (is_same_type or (is_real(old) and is_real(new or old)))
            ):
                odd.append(key)
        if odd:
            cause = "the adapter cannot be merged into quantized, sparse or integer tensors"
            raise mismatch(cause, odd, "Give the base in floating point, as it was before it was quantized.")

    def _take_whole_tensors(self, groups: list[list[str]]) -> None:
        replacements = {self.keys[name]: tensor for name, tensor in self.adapter.replacements.items()}
        copies = {self.keys[name]: tensor for name, tensor in self.adapter.copies.items()}
        for group in groups:
            if given := [replacements[key] for key in group if key in replacements]:
                self.recipes |= dict.fromkeys(group, Recipe(given[0]))
        whole = replacements | copies
        self.recipes |= {key: Recipe(tensor) for key, tensor in whole.items()}
        for key, tensor in whole.items():
            old = self.base.get(key, tensor).shape
            # More tokens or other classes change the number of rows, and then the whole layer is saved.
            is_resized = (
                old[1:] == tensor.shape[1:] and tensor.numel and join(layer_of(key), "weight") in whole
            )
            if old != tensor.shape and not (is_resized and len(old) == len(tensor.shape)):
                cause = f"the adapter has {list(tensor.shape)}, but the base has {list(old)} in"
                raise mismatch(cause, [key], "Check that this is the base that it was trained on.")

    def _take_updates(self) -> None:
        layers = {self.keys[self.placement.weights[name]]: lora for name, lora in self.adapter.layers.items()}
        weights = self.base | {key: recipe.start for key, recipe in self.recipes.items()}
        model, renamed = self.draft.model, self.placement.renamed
        classes = {key: model.layer(layer_of(renamed[key])) for key in layers if model and key in renamed}
        ways, assumed = orientations(layers, weights, classes, self.adapter.config.is_transposed)
        message = (
            "took these square weights to be laid out as fan_in_fan_out and the layers near them suggest"
        )
        self._note(Grade.ASSUMED, message, assumed, f"{spell('model')} decides it.")
        for key, lora in layers.items():
            left, right = (transposed(lora.a), transposed(lora.b)) if ways[key] else (lora.b, lora.a)
            self.recipes[key] = Recipe(
                weights[key], Update(left, right, lora.scale, lora.magnitude, ways[key])
            )
        for name, lora in self.adapter.layers.items():
            if lora.bias:
                if weights[key := self.keys[f"{name}.bias"]].shape != (lora.bias.numel,):
                    raise mismatch("the adapter's bias has another length than", [key], "Check the base.")
                self.recipes[key] = Recipe(weights[key], Update(lora.bias, None, lora.scale))

    def _results(self, groups: list[list[str]]) -> dict[str, StoredTensor]:
        """The new tensors. Keys that are made of the same share one."""
        groups = [group for group in groups if not self.recipes.keys().isdisjoint(group)]
        recipes = {key: Recipe(self.base[key]) for group in groups for key in group} | self.recipes
        results: dict[str, StoredTensor] = {}
        for group in groups:
            sets = alike(group, recipes)
            if len(sets) > 1:
                self._part(group, sets)
            for keys in (keys for keys in sets if not self.recipes.keys().isdisjoint(keys)):
                results |= dict.fromkeys(keys, self._made(keys[0], recipes[keys[0]]))
        dense = (key for key, value in self.base.items() if isinstance(value, StoredTensor))
        vocabularies = [key for key in dense if leaf_of(layer_of(key)) in _VOCABULARIES]
        for key in self.added:  # An output layer that the base left out is still tied if it is the same.
            twins = (x for x in vocabularies if x in results and recipes[x].equals(recipes[key]))
            results[key] = results[twin] if (twin := next(twins, None)) else self._made(key, recipes[key])
        if not self.draft.model:
            self._mind_hidden_ties(vocabularies, results)
        return results

    def _made(self, key: str, recipe: Recipe) -> StoredTensor:
        old = self.base.get(key, recipe.start)
        dtype = old.dtype
        if self.dtype and self.dtype != dtype and is_real(old):  # So that it is rounded only once.
            kinds = dtype, self.dtype, *([DTYPES["float32"]] if recipe.update else [])
            widest = max(kinds, key=lambda kind: kind.itemsize)
            dtype = widest if recipe.update else recipe.start.dtype
        made = merged(recipe.start, recipe.update, dtype, key)
        return replace(made, is_parameter=old.is_parameter, requires_grad=old.requires_grad)

    def _part(self, group: list[str], sets: list[list[str]]) -> None:
        if self.adapter.config.keeps_ties:
            raise mismatch("the adapter has ensure_weight_tying, but makes these differ", group, WITH_PEFT)
        ties = [{self.model_ties[key] for key in keys if key in self.model_ties} for keys in sets]
        if sum(map(len, ties)) > len(set().union(*ties)) or self.placement.restored.keys() & group:
            next_step = (
                f"Migrate the base with this {spell('model')} alone, which fills in tied keys. Then merge "
                "into the result, without a model or with one that does not tie them."
            )
            raise mismatch("the adapter makes these differ, but the model ties them", group, next_step)
        self._note(
            Grade.LOSSY, "these are no longer tied, since the adapter makes them differ", group, _UNTIE
        )

    def _mind_hidden_ties(self, vocabularies: list[str], results: dict[str, StoredTensor]) -> None:
        """A file may leave out an output layer that is tied, and then only a model shows that it exists."""
        weights = self.base | results
        copies = {self.keys[name] for name in self.adapter.copies}
        message = "these differ from the embedding, to which the base's model may tie them"
        heads = [
            key
            for key in self.added
            if any(weights[x].shape == results[key].shape for x in vocabularies)
            and all(weights[x].identity != results[key].identity for x in vocabularies)
        ]
        self._note(Grade.LOSSY, message, heads, _UNTIE)
        for key in (x for x in vocabularies if x in copies or (x in self.recipes and self.recipes[x].update)):
            shapes = weights[key].shape, self.base[key].shape
            if any(x != key and isinstance(v, Tensor) and v.shape in shapes for x, v in weights.items()):
                continue
            hint = f"Migrate the base with {spell('model')} alone, to fill in tied keys, and merge into that."
            if self.adapter.config.predicts_tokens and key in copies:
                raise mismatch(
                    "the base leaves out its output layer, which needs the old values of", [key], hint
                )
            message = (
                "an output layer that is tied to this changes too, as in PEFT's merge but not in training"
            )
            self._note(
                Grade.LOSSY if self.adapter.config.predicts_tokens else Grade.ASSUMED, message, [key], hint
            )

    def _report(self, results: dict[str, StoredTensor]) -> None:
        recipes, adapter = self.recipes, self.adapter
        updated = [key for key, recipe in recipes.items() if recipe.update]
        kind = "DoRA" if adapter.config.is_dora else "LoRA"
        self._note(
            Grade.EXACT, f"merged the {kind} updates of {count(len(adapter.layers), 'layer')}", updated
        )
        taken = [key for key in recipes if key in self.base and recipes[key].start is not self.base[key]]
        self._note(Grade.EXACT, "took these from the adapter, which saved them whole", taken)
        resized = [key for key in taken if results[key].shape != self.base[key].shape]
        hint = "Give the model that size; in transformers, by vocab_size or num_labels."
        self._note(Grade.ASSUMED, "these have another number of rows in the adapter", resized, hint)
        self._note(Grade.ASSUMED, "added these from the adapter, since the base lacks them", self.added)

        rounded: dict[DType, list[str]] = {}
        for key, recipe in recipes.items():
            new, old = results[key].dtype, recipe.start.dtype
            if new.itemsize == 2 if recipe.update else new != old and new.itemsize <= old.itemsize:
                rounded.setdefault(new, []).append(key)
        for dtype, keys in rounded.items():
            hint = f"{spell(dtype='float32' if dtype.itemsize == 2 else 'float64')} keeps them."
            self._note(
                Grade.LOSSY, f"rounded the results to {dtype.name}, which drops small changes", keys, hint
            )

        unsaved = (k for k, v in self.base.items() if isinstance(v, Tensor) and k not in recipes)
        message = "kept the base's values, since the adapter lacks these of its modules_to_save"
        self._note(Grade.ASSUMED, message, filter(adapter.is_saved_module, unsaved))
        message = "several of alpha_pattern match these; took the first, as PEFT does on loading"
        self._note(
            Grade.ASSUMED, message, adapter.contested, "PEFT sorts them as it saves, so training may differ."
        )

    def _add_prefix(self) -> None:
        """A head outside the adapter's prefix needs the base's keys to go inside it."""
        shift, node = self.placement.shift, self.draft.node
        if self.placement.is_guess:
            whose, prefix = ("adapter", shift.of_adapter) if shift.of_adapter else ("base", shift.of_base)
            message = f"matched the names by their ends, since only the {whose} has the prefix '{prefix}.'"
            self._note(Grade.ASSUMED, message, self.placement.keys.values())
        outside = {name for name in self.placement.added if not is_below(name, shift.of_adapter)}
        if not (outside and self.placement.is_as_in_file):
            return
        outside |= {key for name, key in self.placement.keys.items() if not is_below(name, shift.of_adapter)}
        entries = {key if key in outside else join(shift.of_adapter, key): v for key, v in node.items()}
        message = f"added the prefix '{shift.of_adapter}.', since the adapter has layers beside the base"
        self._note(Grade.ASSUMED, message, (key for key in node if key not in outside))
        node.clear()
        node.update(entries)
        if isinstance(metadata := getattr(node, "_metadata", None), dict):
            moved = ((join(shift.of_adapter, str(layer)), entry) for layer, entry in metadata.items())
            vars(node)["_metadata"] = OrderedDict(moved)
