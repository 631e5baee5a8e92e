import functools
import sys

import pytest

from feedline.common.usercode import signature_of


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_a_signature_may_name_what_only_a_type_checker_sees():
    class Net:
        def __init__(self, schema: Schema): ...  # noqa: F821

        def forward(self, x: Tensor) -> Tensor: ...  # noqa: F821

    assert list(signature_of(Net).parameters) == ["schema"]
    assert str(signature_of(Net(None).forward)) == "(x: Tensor) -> Tensor"


def test_a_wrapper_is_looked_through_unless_its_own_signature_is_asked_for():
    wrapper = functools.wraps(lambda inner: None)(lambda outer: None)
    assert str(signature_of(wrapper)) == "(inner)"
    assert str(signature_of(wrapper, follow_wrapped=False)) == "(outer)"
