"""All that a release offered is still there. Additions are fine."""

import interface
import pytest
from releases import environment, every_release, losses, read_json, terminal

import nbdist

pytestmark = pytest.mark.everyday

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(autouse=True)
def same_nbdist(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])


def broken_calls(old, new, where):
    def by_name(parameters):
        # No caller can name *args, **kwargs or a positional-only parameter.
        found = {}
        for place, each in enumerate(parameters):
            kind = each["kind"]
            name = kind if kind.startswith("VAR") else each["name"]
            name = f"argument {place}" if kind == "POSITIONAL_ONLY" else name
            found[name] = {
                "kind": kind,
                "default": each.get("default"),
                "place": place if kind in BY_POSITION else None,
            }
        return found

    old, new = by_name(old), by_name(new)
    added = [name for name in new if name not in old and not name.startswith("VAR")]
    required = [f"{where} now needs {name}" for name in added if new[name]["default"] is None]
    return losses(old, new, where) + required


def changes(old, new, where):
    found = losses(old["kind"], new["kind"], where)
    lost_bases = [base for base in old.get("bases", ()) if base not in new.get("bases", ())]
    found += [f"{where} is no longer a {base}" for base in lost_bases]
    if "parameters" in old:
        found += broken_calls(old["parameters"], new.get("parameters", []), where)
    return found


def lost_flags(old, new):
    for command, flags in new.items():
        for flag, now in flags.items():
            words = old.get(command, {}).get(flag, now)["words"]
            now["words"] = [word for word in words if word in now["words"]]
    return losses(old, new)


@every_release
def test_every_released_name_is_there_with_its_arguments_and_bases(release):
    names = read_json(release / "interface.json")["names"]
    assert set(names) - set(nbdist.__all__) == set()
    found = [changes(old, interface.describe_name(name), name) for name, old in names.items()]
    assert [each for some in found for each in some] == []


@every_release
def test_every_released_member_is_there_with_its_arguments_and_defaults(release, cluster):
    objects = interface.live_objects(cluster) | interface.timing_objects(release)
    found = []
    for title, old in read_json(release / "interface.json")["objects"].items():
        holder = objects[title]
        assert title not in nbdist.__all__ or isinstance(holder, getattr(nbdist, title))
        found += losses(old["fields"], interface.describe_fields(holder), f"fields of {title}")
        for name, member in old["members"].items():
            try:
                found += changes(member, interface.describe_member(holder, name), f"{title}.{name}")
            except AttributeError:
                found.append(f"{title}.{name} is gone")
    assert found == []


@every_release
def test_every_released_flag_is_still_a_keyword_in_python(release, cluster, capsys):
    magics = read_json(release / "interface.json")["magics"]

    def keywords(flags):  # None is a value that is not given, but its name is checked
        return {flag[2:].replace("-", "_"): None for flag in flags}

    of_cluster = magics["%nbdist start"].keys()
    nbdist.start(**keywords(of_cluster) | {"dry_run": True, "launcher": "local"})
    assert "nothing was launched" in capsys.readouterr().out
    cluster.run("pass", **keywords(magics["%%distributed"].keys() - of_cluster))
    for kind in ("p2p", "collectives"):
        own = magics[f"%nbdist {kind}"].keys() - of_cluster - {"--save", "--compare"}
        quick = {"sizes": [64], "budget": 0.1, "backend": "gloo"}
        quick |= {"pairs": [(0, 1)]} if kind == "p2p" else {"ops": "broadcast"}
        assert getattr(cluster, kind)(**keywords(own) | quick).rows


@every_release
def test_every_released_magic_is_there_with_its_commands_and_flags(release):
    released = read_json(release / "interface.json")["magics"]
    assert lost_flags(released, interface.describe_magics()) == []


@every_release
def test_every_released_terminal_command_is_there_with_its_flags(release):
    released = read_json(release / "interface.json")["terminal"]
    assert lost_flags(released, interface.describe_terminal()) == []
    assert terminal("--version").stdout == f"nbdist {nbdist.__version__}\n"
