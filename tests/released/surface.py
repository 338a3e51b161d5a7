"""Describes the public names, signatures and flags. Run it to print them as JSON."""

import dataclasses
import importlib
import inspect
import json
import os
import re
from pathlib import Path

from tpuinput._cli.main import command_of

ROOT = Path(__file__).parents[2]
MODULES = ("tpuinput", "tpuinput.tf", "tpuinput.tf.seq2seq", "tpuinput.keras", "tpuinput.jax")


def parameters(function):
    """Each parameter as [name, kind, default], with None for no default."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """What a class of ours defines: parameters for a method, and None for an attribute."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tpuinput"):
            for name in vars(base):
                if not name.startswith("_"):
                    value = getattr(kind, name)
                    found[name] = parameters(value) if inspect.isroutine(value) else None
    if dataclasses.is_dataclass(kind):
        found |= {f.name: None for f in dataclasses.fields(kind) if not f.name.startswith("_")}
    return found


def returned_types():
    """The classes that have no public name, but whose objects users are handed."""
    import tempfile

    import tensorflow as tf

    import tpuinput
    import tpuinput.tf

    config = tpuinput.load_config(ROOT / "configs/movielens.toml")
    batch = {"user": [1] * 16, "movie": [2] * 16}
    plan = tpuinput.fit_limits(config.plan(global_batch_size=16), [batch])
    packed = tpuinput.pack(plan, batch)
    steps = tpuinput.tf.distribute(tf.data.Dataset.range(2).batch(2), None, global_batch_size=2)
    with tempfile.NamedTemporaryFile() as file:
        reader = tpuinput.read(config, file.name, per_host_batch_size=1)
        feed = tpuinput.feed(config, file.name, plan)
    return {
        "load_config()": config,
        "load_config().data": config.data,
        "Plan.stacks[]": plan.stacks["users"],
        "pack()": packed,
        "pack().buffers[]": packed.buffers["users"],
        "pack().stats[]": packed.stats["users"],
        "read()": reader,
        "feed()": feed,
        "feed().stats": feed.stats,
        "tf.distribute()": steps,
        "iter(tf.distribute())": iter(steps),
    }


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[full] = parameters(value) if callable(value) and not is_error else None
            if inspect.isclass(value):
                found |= {f"{full}.{key}": own for key, own in members(value).items()}
    for place, value in returned_types().items():
        found |= {f"{place}.{key}": own for key, own in members(type(value)).items()}
    return found


def shown(found):
    """Keeps the names that the manual shows, in its pages or in its API reference."""
    exported = {
        f"{name}.{key}": getattr(module, key)
        for name, module in zip(MODULES, map(importlib.import_module, MODULES), strict=True)
        for key in module.__all__
    }
    texts = [page.read_text() for page in ROOT.glob("docs/**/*.md")]
    words = set(re.findall(r"\w+", " ".join([*texts, *(one.__doc__ for one in exported.values())])))

    def is_shown(name):
        owner, _, key = name.rpartition(".")
        member = getattr(exported.get(owner), key, None)
        has_entry = (callable(member) or isinstance(member, property)) and member.__doc__
        return name in exported or key in words or has_entry

    return {name: value for name, value in found.items() if is_shown(name)}


def flags():
    """Each program's flags. Those of the trainer and the launcher come with their defaults."""
    commands = ("plan", "profile", "check", "vocabulary", "prepare", "train", "launch")
    programs = {f"tpuinput {name}": name for name in commands}
    programs |= {"train.py": "train", "launch_local": "launch", "launch_tpu": "launch"}
    found = {}
    for program, name in programs.items():
        options = command_of(name)[1]
        defaults = {key: options[key].default_as_str for key in options if options[key].help}
        found[program] = {
            key: text.strip("'") if text and name in ("train", "launch") else None
            for key, text in defaults.items()
        }
    return found


if __name__ == "__main__":
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # As in the tests.
    rows = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in shown(names()).items())
    print(
        '{"names": {', ",\n".join(rows), f'}}, "flags": {json.dumps(flags(), indent=1)}}}', sep="\n"
    )
