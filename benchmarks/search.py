"""How long `migrate --search` takes on a transformer whose layers have lost their names.

    python benchmarks/search.py [--model bert] [--width 768] [--other-names]

It needs transformers. Every layer gets a random name, a third of the matrices are transposed, and the file is
sorted. The result has to equal the original bit for bit.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import ckptcompat


def build(name: str, width: int, renamed: bool = False) -> torch.nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=12, vocab_size=1000, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    if renamed:  # The original: the same code, with every layer also known by a random name.
        generator, children = random.Random(0), dict(model._modules)
        for layer in [layer for layer in model.modules() if next(layer.parameters(False), None) is not None]:
            model.add_module("".join(generator.choices("bcdfghjlmnprst", k=8)), layer)
        for key, child in children.items():
            del model._modules[key]
            vars(model)[key] = child
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="bert", help="a text model's type in transformers")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--other-names", action="store_true", help="the recorded names are not the file's")
    options = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"name": options.model, "width": options.width}
    original = build(**sizes, renamed=True)
    for parameter in original.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    state, model = original.state_dict(), build(**sizes)
    expected = dict(zip(model.state_dict(), state.values(), strict=True))
    saved = {
        "x" * options.other_names + key: (x.T if x.dim() == 2 and random.Random(key).random() < 1 / 3 else x)
        for key, x in state.items()
    }
    with tempfile.TemporaryDirectory() as name:
        old, new, reference = (Path(name, file) for file in ("old.safetensors", "new.pth", "recorded.npz"))
        arguments = sizes | {"renamed": True}
        ckptcompat.record(
            f"{__file__}:build", state, reference, model_args=arguments, inputs="1x16:int64:2..999"
        )
        save_file({key: value.contiguous() for key, value in saved.items()}, old)
        start, cpu = time.perf_counter(), time.process_time()
        ckptcompat.migrate(old, new, model=model, reference=reference, search=True)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        print(f"{len(saved)} keys: {seconds:.1f} s, {cpu:.1f} s of CPU")
        found = torch.load(new)
    return int(not all(torch.equal(found[key], value) for key, value in expected.items()))


if __name__ == "__main__":
    raise SystemExit(main())
