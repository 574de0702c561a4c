"""Flow runs as a user sees them, with a real Prefect server on loopback and a real browser."""

import json
import re
import shutil
import time

import pytest

from lmkiln.scheduling.artifacts import SHOWN
from lmkiln.workspace import paths
from lmkiln.workspace.locks import machine_turn
from tests.helpers import free_port, live_steps, wait_until
from tests.scheduling.served import saved_steps, serving

pytestmark = pytest.mark.slow

EXTRA_STAGE = """
  count:
    cmd: wc -c artifacts/samples.json > artifacts/count.txt
    deps: [artifacts/samples.json]
    outs: [artifacts/count.txt]

plots:"""


@pytest.fixture(scope="module")
def served(workspace):
    graph = workspace.root / "dvc.yaml"
    graph.write_text(graph.read_text().replace("\nplots:", EXTRA_STAGE))
    shutil.copyfile(workspace.root / "params.yaml", workspace.root / "presets/tiny.yaml")
    with serving(workspace, free_port(), "--cron", "* * * * *") as made:
        filters = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        made.first = wait_until(
            lambda: made.post("/flow_runs/filter", **filters), "cron", every=0.5
        )[0]
        made.clear_schedules()
        yield made


@pytest.fixture
def page(page):
    """The UI does not repeat a request that finds the server's SQLite file locked. A user does."""

    def repeat(route):
        for _ in range(20):
            if (response := route.fetch()).status != 503:
                break
            time.sleep(1)
        route.fulfill(response=response)

    page.route(
        re.compile(r"^http://127\.0\.0\.1:\d+/api/.*/(create_flow_run|set_state|resume)$"), repeat
    )
    return page


def submit_form(served, page, overrides, **choices):
    """Start a run by clicks alone, from the address that `lmkiln schedule` has printed."""
    page.goto(f"{served.ui}/deployments/deployment/{served.deployment}")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    for parameter, choice in choices.items():
        page.get_by_role("button", name=f"Select {parameter}").click()
        page.get_by_role("option", name=choice, exact=True).click()
    page.get_by_role("group").nth(1).get_by_role("textbox").fill(overrides)
    with page.expect_response("**/create_flow_run") as created:
        page.get_by_role("button", name="Submit").click()
    assert created.value.ok, created.value.text()
    assert created.value.json()["parameters"] == {"overrides": json.loads(overrides), **choices}
    return created.value.json()["id"]


def cause_of(served, run, page=None):
    """A failed run's message, which must also lead its log, and be in view on its page."""
    from playwright.sync_api import expect

    state = served.end_of(run)
    first = served.logs(run)[0]
    assert (state["type"], first["level"]) == ("FAILED", 40)
    assert first["message"].startswith(state["message"])
    if page:
        page.goto(f"{served.ui}/runs/flow-run/{run}")
        expect(page.get_by_text(f"{state['message']} (Failed at")).to_be_in_viewport(ratio=0.5)
        expect(page.get_by_text(f" failed: {state['message'][:20]}")).to_be_in_viewport()
    return state["message"]


def test_a_scheduled_run_finishes_and_the_next_is_cached(served):
    assert (
        served.first["auto_scheduled"] and served.end_of(served.first["id"])["name"] == "Completed"
    )
    tasks = served.tasks(served.first["id"], 23)
    assert {task["state_name"] for task in tasks.values()} == {"Completed"}
    assert [edge["id"] for edge in tasks["count"]["task_inputs"]["wait_for"]] == [
        tasks["sample"]["id"]
    ]
    logs = served.post("/logs/filter", logs={"task_run_id": {"any_": [tasks["train"]["id"]]}})
    assert any("tokens/s" in entry["message"] for entry in logs)
    shown = {artifact["key"]: artifact["data"] for artifact in served.post("/artifacts/filter")}
    assert "chosen" in shown["hardware-plan"] and r"val\_bpb" in shown["metrics"]
    assert served.workspace.read("samples.json")[0]["prompt"].split()[0] in shown["samples"]

    again = served.start()
    assert served.end_of(again)["name"] == "Completed"
    states = {name: task["state_name"] for name, task in served.tasks(again, 23).items()}
    assert {name for name, state in states.items() if state != "Cached"} == {"recipe"}


def test_a_bad_parameter_fails_while_the_machine_is_taken(served, page):
    with machine_turn():
        listed = submit_form(served, page, "[1,2]")
        assert cause_of(served, listed, page).startswith("overrides is [1, 2], and should be keys")
        unfitting = served.start(overrides={"train.batch_tokens": 100})
        assert "must be a multiple of model.context" in cause_of(served, unfitting)
    assert not any("Traceback" in x["message"] for x in served.logs(listed))


def test_a_failed_stage_shows_its_cause_first_and_is_not_retried(served, page):
    run = submit_form(served, page, '{"tokenizer.vocab_size": "1M"}', target="tokenizer")
    assert cause_of(served, run, page).startswith("tokenizer.vocab_size")

    def all_logs():  # they are sent in batches, the last after the run's final state
        found = served.logs(run)
        own = [entry["message"] for entry in found if not entry["task_run_id"]]
        return any(message.startswith("Finished in") for message in own) and found

    logs = wait_until(all_logs, "the flow's last log", every=0.5)
    assert not any("Traceback" in entry["message"] for entry in logs)
    assert [x["level"] for x in logs if x["message"].startswith("error: tokenizer.")] == [40]
    task = served.tasks(run, 5)["tokenizer"]
    assert (task["state_type"], task["run_count"]) == ("FAILED", 1)


def test_a_run_from_the_form_is_named_and_shows_its_result(served, page):
    from playwright.sync_api import expect

    run = submit_form(served, page, '{"train": {"lr": 0.005}}', preset="tiny")
    message = served.end_of(run)["message"]

    entry = json.loads(served.workspace.lmkiln("runs", "--json"))[-1]
    assert message == f"Verdict: {entry['metrics']['verdict']}".replace("`", '"')
    assert f' --from {entry["name"]}"' in message and not any(
        "`" in x["message"] for x in served.logs(run)
    )
    name, loss = entry["name"], f"{entry['metrics']['val_loss']:.4f}"
    page.set_viewport_size({"width": 1280, "height": 2000})  # only rows in view are drawn
    page.goto(f"{served.ui}/runs")
    expect(page.get_by_text(f"{name} tiny train.lr=0.005 loss {loss}")).to_be_visible()
    own = served.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}})
    links = {x["key"]: f"{served.ui}/artifacts/artifact/{x['id']}" for x in own}
    page.goto(links["loss"])
    page.wait_for_function(
        "[...document.images].some(x => x.src[0] == 'd' && x.naturalWidth > 300)"
    )
    page.goto(links["result"])
    result = page.get_by_test_id("markdown-display")
    expect(result.get_by_role("cell", name=loss)).to_be_visible()
    expect(result.get_by_role("code")).to_contain_text(["lmkiln extend", f"runs --get {name}"])
    report = served.workspace.root / ".lmkiln/runs" / name / "report.html"
    assert f"Report: {report}" in result.inner_text() and "`" not in result.inner_text()
    assert f"<h1>{name}</h1>" in report.read_text() and list(report.parent.glob("export/hf/*"))


def test_the_parts_of_each_sample_are_labelled(served, page):
    from playwright.sync_api import expect

    tuned = {"prompt": "Why?", "before": "# So", "text": "<b>As</b>", "reference": "*Thus*"}
    samples = [{"prompt": "We", "text": "must"}, tuned | {"model": "chat"}]
    markdown = SHOWN[paths.SAMPLES][1](samples)
    artifact = served.post("/artifacts/", type="markdown", data=markdown)["id"]
    page.goto(f"{served.ui}/artifacts/artifact/{artifact}")
    expect(page.get_by_test_id("markdown-display")).to_have_text(
        "Base model, sample 1 Prompt We Continuation must "
        "Tuned model (chat), sample 1 Prompt Why? Reply before tuning # So "
        "Reply after tuning <b>As</b> Reference answer *Thus*",
        use_inner_text=True,
    )


def test_a_waiting_run_says_which_run_it_waits_for_and_how_far_that_is(served, page):
    from playwright.sync_api import expect

    root = served.workspace.root
    with served.workspace.start("lmkiln", "sweep", "train.tokens=256M", stdout=None) as sweep:
        try:
            wait_until(lambda: live_steps(root) > 5, "steps")
            run = served.start(target="recipe")
            page.set_viewport_size({"width": 1280, "height": 2000})  # only rows in view are drawn
            page.goto(f"{served.ui}/runs/flow-run/{run}")
            which = re.escape(f"on this machine: lmkiln sweep (process {sweep.pid} in {root})")
            far = r", at the stage train, step [\d,]+ of 1,000,000, loss .* left\."
            expect(page.get_by_text(re.compile(which + far)).nth(1)).to_be_visible()

            queued = served.start(overrides={"model.arch": "lama"}), served.start(overides={})
            assert re.match(r"overrides: model.arch .* llama\?", cause_of(served, queued[0], page))
            assert "Did you mean overrides?" in cause_of(served, queued[1])
        finally:
            sweep.terminate()
    assert served.end_of(run)["type"] == "COMPLETED"
    served.workspace.lmkiln("clean", "--all")


@pytest.mark.long
def test_the_menu_pauses_resumes_and_cancels_training(served, page):
    root = served.workspace.root
    run = served.start(overrides={"train.tokens": "256M"}, target="train")

    def press(item, confirmation):
        page.goto(f"{served.ui}/runs/flow-run/{run}")
        page.get_by_role("button", name="Open menu").click()
        page.get_by_role("menuitem", name=item, exact=True).click()
        page.get_by_role("button", name=confirmation, exact=True).click()

    def stopped(times):
        tasks = served.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
        return [x["state_name"] for x in tasks if x["name"] == "train"] == ["Cancelled"] * times

    def last_polled():  # a deployment shows as Not Ready once that is a minute ago
        queues = served.post(f"/work_pools/{served.settings()['work_pool_name']}/queues/filter")
        return queues[0]["last_polled"]

    wait_until(lambda: live_steps(root) > 5, "steps")
    polled = last_polled()
    refusal = served.workspace.lmkiln("clean", "--keep", "9", "--dry-run", code=2)
    assert re.search(r"the flow run train.tokens=256M \(.*\), at the stage train, step", refusal)
    wait_until(lambda: last_polled() != polled, "a poll during the run", every=0.5)
    press("Pause", "Pause Flow Run")
    wait_until(lambda: stopped(1), "the suspension", every=0.5)
    step = live_steps(root)
    assert saved_steps(root / ".lmkiln/checkpoints") == [step]
    press("Resume", "Resume")
    wait_until(lambda: live_steps(root) > step + 5, "more steps")
    assert f"Resuming from step {step:,}." in served.log.read_text()
    press("Cancel", "Cancel Flow Run")
    assert served.end_of(run)["type"] == "CANCELLED"
    wait_until(lambda: stopped(2), "the cancellation", every=0.5)
    assert saved_steps(root / ".lmkiln/checkpoints")[-1] == live_steps(root) > step
    assert "Traceback" not in served.log.read_text()
    served.workspace.lmkiln("clean", "--all")
