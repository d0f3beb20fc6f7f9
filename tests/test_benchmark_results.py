"""How the benchmark plans its jobs, keeps their rows, and makes the manual's figures of them."""

import pytest

from benchmarks import figures, results
from benchmarks.__main__ import is_finished, matches, pattern, stored
from benchmarks.harness import SECTIONS, SMALL_CALL, load_section
from benchmarks.jobs import Job, plan

MACHINE = {"card": "A card", "versions": {"torch": "2.11"}}


def merged(found, section, cases, commit="abc", machine=MACHINE):
    rows = {n: {side: stored(row, commit) for side, row in s.items()} for n, s in cases.items()}
    results.merge(found, section, machine | {"cases": rows})
    return found


def times(side, call, gpu=None):
    return {f"{side} ms": call} | ({f"{side} GPU time ms": gpu} if gpu else {})


@pytest.fixture
def zoo():
    """Two networks: one with every mode from two runs, and one with a failed mode and another."""
    first = {
        "resnet50, training": {
            "ours": times("ours", 10.0, 8.0) | times("eager", 40.0),
            "default": times("compile", 30.0, 16.0),
        },
        "hifigan, training": {
            "ours": times("ours", 10.0, 8.0) | times("eager", 10.0),
            "default": times("compile", 20.0, 4.0),
            "reduce-overhead": {"error": "Traceback\n  File\nRuntimeError: no\n\nSome advice"},
        },
    }
    later = {
        "reduce-overhead": times("compile", 20.0),
        "max-autotune": times("compile", 22.0),
        "max-autotune-no-cudagraphs": times("compile", 25.0, 12.0),
    }
    return merged(merged({}, "zoo", first), "zoo", {"resnet50, training": later}, "def")


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_the_manual_has_the_published_results(page):
    text = page.read_text(encoding="utf-8")
    assert text == figures.render(text, results.read(results.PUBLISHED)), "run make figures"


def test_the_manual_has_a_place_for_every_section():
    texts = [page.read_text(encoding="utf-8") for page in figures.PAGES]
    names = {part[2] for text in texts for part in figures.MARKED.finditer(text)}
    assert names == {*SECTIONS, "headlines", "chart", "losses"}


def test_a_lead_is_against_the_fastest_mode_of_each_case_and_job(zoo):
    line = figures.headline(zoo, "Training", "zoo", "training$")
    assert line[1:] == ["2.00× (1.00×), 2 of 8", "2.00×, 1 of 8", "1.50×, 1 of 8"]
    text = figures.generated(zoo, "zoo")
    assert "| resnet50, training | 10.0 | 40.0 | 20.0 | reduce-overhead | 4.00× | 2.00× |" in text
    assert "| hifigan, training | 10.0 | 10.0 | – | – | 1.00× | – |" in text


@pytest.mark.parametrize(
    ("section", "name", "untried", "quoted"),
    [
        ("zoo", "hifigan, training", "default", []),
        ("zoo", "hifigan, training", "reduce-overhead", ["compile GPU time ms"]),
        ("zoo", "hifigan, training", "max-autotune", ["compile GPU time ms"]),
        ("zoo", "hifigan, training", "max-autotune-no-cudagraphs", ["compile ms"]),
        ("stacks", "radial, small", "reduce-overhead", []),
        ("stacks", "radial, large", "max-autotune-no-cudagraphs", []),
        ("stacks", "radial, large", "reduce-overhead", ["compile ms"]),
    ],
)
def test_no_lead_is_quoted_while_a_mode_that_can_apply_is_untried(section, name, untried, quoted):
    row = times("compile", 2.0, 1.0 if section == "zoo" else None)
    sides = {mode: row for mode in Job(section, name).case.modes if mode != untried}
    found = merged({}, section, {name: {"ours": times("ours", 1.0)} | sides})
    assert [key for key in results.rows(found, section)[name] if "compile" in key] == quoted


def test_while_compiles_call_lacks_a_mode_ours_is_set_against_its_gpu_time(zoo):
    del zoo["zoo"]["cases"]["resnet50, training"]["max-autotune"]
    line = figures.headline(zoo, "Training", "zoo", "training$")
    assert line[2:] == ["1.20×, 1 of 8 †", "1.50×, 1 of 8"]
    assert "our call's lead over compile's GPU time | 1.20× |" in figures.generated(zoo, "zoo")


def test_a_run_of_fewer_modes_has_leads_over_those(zoo):
    row = results.rows(zoo, "zoo", ["default", "reduce-overhead"])["hifigan, training"]
    assert (row["compile ms"], row["compile GPU time ms"]) == (20.0, 4.0)


def test_what_failed_or_was_lost_is_stated(zoo):
    origin = figures.origin(zoo, "zoo").replace("\n", " ")
    assert "`abc`, `def`" in origin and "Failed: hifigan, training under reduce-" in origin
    assert "reduce-overhead (1 of 2)" in origin and "over compile: 1 of 2 cases" in origin
    lost = ["`zoo`", "compile, GPU time", "1 of 2", "hifigan, training: 0.500×"]
    assert list(figures.losses(zoo)) == [lost]


def test_a_peer_that_fails_in_every_mode_does_not_lack_modes():
    sides = {mode: {"error": "it died"} for mode in Job("flows", "nsf training").case.modes}
    found = merged({}, "flows", {"nsf training": {"ours": times("ours", 1.0)} | sides})
    origin = figures.origin(found, "flows").replace("\n", " ")
    assert "Failed: nsf training under default" in origin and "Too few modes" not in origin


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_without_results_says_so(section):
    assert figures.generated({}, section).startswith("Not measured")
    failed = {name: {"ours": {"error": "it died"}} for name in load_section(section).CASES}
    assert "Failed:" in figures.generated(merged({}, section, failed), section)


def test_every_headline_names_cases_that_exist():
    for _, section, cases in figures.BROUGHT + figures.SMALLER:
        assert figures.among(load_section(section).CASES, cases)


def test_a_note_in_place_of_a_time_is_no_time():
    row = times("ours", 1.0, 1.0) | times("library", 3.0, "cannot be captured")
    found = merged({}, "flows", {"nsf sample": {"ours": row}})
    (figure,) = load_section("flows").summarize(results.rows(found, "flows"))
    assert figure.value == 3


def test_a_run_resumes_from_the_file_unless_the_card_is_another(zoo, tmp_path):
    results.write(tmp_path / "results.json", zoo)
    found = results.read(tmp_path / "results.json")
    assert found == zoo
    failure = found["zoo"]["cases"]["hifigan, training"]["reduce-overhead"]
    assert failure["error"] == "RuntimeError: no"
    jobs = [Job("zoo", "hifigan, training", side) for side in ("ours", *SMALL_CALL)]
    assert [is_finished(job, found, MACHINE) for job in jobs] == [True, True, False, False]

    other = MACHINE | {"card": "Another card"}
    assert not is_finished(jobs[0], found, other)
    merged(found, "zoo", {"hifigan, batch 1": {"ours": times("ours", 1.0)}}, machine=other)
    assert list(found["zoo"]["cases"]) == ["hifigan, batch 1"] and found["zoo"]["modes"] == []


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "old.json").write_text('{"format": 1}')
    with pytest.raises(ValueError, match="format 2"):
        results.read(tmp_path / "old.json")


def test_the_longest_jobs_start_first_in_the_modes_that_can_help():
    jobs = plan(["planar", "zoo"], ["default", "reduce-overhead"])
    assert jobs[0] == Job("zoo", "densenet121, training")

    def sides(jobs, name):
        return {job.side for job in jobs if matches(pattern(f"^planar, {name}(, [^w]+)?$"), job)}

    assert sides(jobs, "dim 2, 8 layers, small") == {"ours", "default", "reduce-overhead"}
    assert sides(jobs, "dim 2, 8 layers, large") == {"ours", "default"}
    tuned = plan(["planar"], ["max-autotune"])
    assert sides(tuned, "dim 2, 8 layers, large") == {"ours", "max-autotune-no-cudagraphs"}
    assert {job.side for job in plan(["zoo"], [])} == {"ours"}


def test_a_section_that_leaves_traces_shares_no_worker():
    block, other = (Job("blocks", name) for name in ("block 1", "block 2"))
    profiled = Job("passes", "block 1, forward")
    assert block.may_follow(other) and block.may_follow(Job("zoo", "hifigan, training"))
    assert not block.may_follow(profiled) and not profiled.may_follow(block)


def test_a_worker_ends_after_it_has_autotuned():
    ours, tuned = Job("blocks", "block 6"), Job("blocks", "block 6", "max-autotune")
    assert tuned.may_follow(ours) and ours.may_follow(Job("blocks", "block 6", "default"))
    assert not ours.may_follow(tuned)
