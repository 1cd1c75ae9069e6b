"""`python -m replay` sees a change in code or weights, and only that."""

from castiron._lower import arena
from replay.__main__ import report
from replay.dump import dump


def test_a_change_in_the_generated_code_is_reported(tmp_path, monkeypatch, capsys):
    old, same, new = (tmp_path / name for name in ("old", "same", "new"))
    dump("lstm", old / "lstm")
    dump("lstm", same / "lstm")
    assert report(old, same) == 0 and "lstm" not in capsys.readouterr().out

    next(same.glob("lstm/*.c")).write_text("// renamed")
    assert report(old, same) == 0 and "lstm: only the text" in capsys.readouterr().out

    place = arena.place

    def shifted(lifetimes):
        offsets, size = place(lifetimes)
        return [offset + 64 for offset in offsets], size + 64

    monkeypatch.setattr(arena, "place", shifted)
    dump("lstm", new / "lstm")
    assert report(old, new) == 1 and "lstm: CODE" in capsys.readouterr().out
