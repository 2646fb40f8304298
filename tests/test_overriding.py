import os

import pytest
import torch

from flux2_te.overriding import overriding, overriding_environment


class Owner:
    def __init__(self):
        self.plain = "old"
        self._stored = "old"

    def method(self):
        return "old"

    @staticmethod
    def static():
        return "old"

    @property
    def guarded(self):
        return self._stored

    @guarded.setter
    def guarded(self, value):
        self._stored = value


@pytest.mark.parametrize("name", ["plain", "method", "guarded"])
def test_an_instance_is_left_as_it_was_even_after_an_error(name):
    owner = Owner()
    before = dict(vars(owner))
    with pytest.raises(KeyError), overriding(owner, name, "new"):
        assert getattr(owner, name) == "new"
        raise KeyError
    assert vars(owner) == before


def test_a_classs_static_method_stays_static():
    with overriding(Owner, "static", "new"):
        assert Owner.static == "new"
    assert Owner().static() == "old"


@pytest.mark.parametrize("create", [False, True])
def test_a_module_gets_its_forward_and_its_children_back_in_order(create):
    children = [torch.nn.ReLU(), torch.nn.Tanh()]
    model = torch.nn.Sequential(*children)
    other = torch.nn.Identity()
    with overriding(model, "0", other, create=create), overriding(model, "forward", str.upper):
        assert model[0] is other
        assert model("new") == "NEW"
    assert list(model) == children
    assert "forward" not in vars(model)


@pytest.mark.parametrize("value", ["new", torch.nn.Identity()])
def test_a_missing_attribute_is_an_error_unless_it_is_to_be_created(value):
    owner = torch.nn.Module()
    with pytest.raises(AttributeError), overriding(owner, "renamed", value):
        pass
    with overriding(owner, "renamed", value, create=True):
        assert owner.renamed is value
    assert not hasattr(owner, "renamed")


def test_the_whole_environment_is_restored(monkeypatch):
    monkeypatch.setenv("FLUX2_TE_REPLACED", "old")
    before = dict(os.environ)
    variables = {"FLUX2_TE_REPLACED": "new", "FLUX2_TE_ADDED": "new"}
    with pytest.raises(KeyError), overriding_environment(variables):
        assert variables.items() <= os.environ.items()
        os.environ["FLUX2_TE_SET_INSIDE"] = "new"
        raise KeyError
    assert dict(os.environ) == before
