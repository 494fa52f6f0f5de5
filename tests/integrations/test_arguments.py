import pytest
from launch import script

from steplog.integrations.adapter import Adapter


def test_a_missing_framework_names_its_extra():
    result = script("""
        import sys
        sys.modules.update(lightning=None, transformers=None, accelerate=None)
        from steplog import integrations

        assert "torch" not in sys.modules
        for name in integrations.__all__:
            try:
                getattr(integrations, name)
            except ImportError as error:
                print(str(error).split()[-1])
    """)
    extras = ("lightning", "accelerate", "transformers")
    assert result.stdout.split() == [f"'steplog[{name}]'." for name in extras], result.stderr


@pytest.mark.parametrize(
    ("dir", "prefix", "options", "said"),
    [
        (object(), "", {}, "dir must be a path"),
        ("run", None, {}, "prefix must be a str"),
        ("run", "", {"logevery": 2}, "logevery"),
    ],
)
def test_a_wrong_argument_raises_before_any_run_opens(dir, prefix, options, said):
    with pytest.raises(TypeError, match=f"^LightningCallback: .*{said}"):
        Adapter("LightningCallback", dir, prefix, options)
