"""Writes api.md from the public names' signatures and docstrings."""

import inspect
from pathlib import Path

import divnorm as dn
from divnorm import lab, stimuli
from divnorm.store import pretrained
from divnorm.studies import run_study

SECTIONS = {
    "divnorm": {name: getattr(dn, name) for name in dn.__all__},
    "divnorm.lab": {name: getattr(lab, name) for name in lab.__all__ if name not in dn.__all__},
    "divnorm.stimuli": {name: getattr(stimuli, name) for name in stimuli.__all__},
    "divnorm.store.pretrained": {"load_pretrained": pretrained.load_pretrained},
    "divnorm.studies": {"run_study": run_study},
}


def call(name, function):
    """Its signature, without types."""
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    plain = [x.replace(annotation=x.empty) for x in parameters]
    return name + str(inspect.Signature(plain)).replace("<class 'torch.nn.modules.activation.ReLU'>", "nn.ReLU")


def members(kind):
    """The first line on each documented method and property that divnorm gives a class."""
    own = {
        name: x
        for base in kind.__mro__[::-1]
        if base.__module__.startswith("divnorm")
        for name, x in vars(base).items()
    }
    for name, member in sorted(own.items()):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_inherited_hook = name not in vars(kind) and issubclass(kind, dn.Mechanism)
        if inspect.isfunction(function) and function.__doc__ and name[0] != "_" and not is_inherited_hook:
            yield f"- `{call(name, function) if function is member else name}`: {function.__doc__.splitlines()[0]}"


def entry(name, thing):
    described = inspect.cleandoc(thing.__doc__ or "")
    heading = name if getattr(thing, "_is_protocol", False) else call(name, thing)
    lines = [f"### {name}", "", "```text", heading]
    if described and not described.startswith(f"{name}("):  # a dataclass without a docstring repeats its signature
        lines += ["", described]
    listed = list(members(thing)) if inspect.isclass(thing) else []
    return "\n".join([*lines, "```", *([""] if listed else []), *listed])


def page():
    parts = ["# API reference", "`python docs/api.py` writes this page from the docstrings."]
    for module, names in SECTIONS.items():
        parts += [f"## {module}", *(entry(name, thing) for name, thing in names.items() if callable(thing))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
