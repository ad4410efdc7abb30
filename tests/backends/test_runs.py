"""End-to-end runs on each backend."""

import signal

import pytest

from swarmfit.tasks.base import Task

METHOD_OVERRIDES = {  # They are small enough for Triton's interpreter.
    "fnn_pso": "dataset=sonar pso.particles=4 pso.iterations=6 pso.penalty=1 model.hidden=[3]",
    "fnn_adam": "dataset=iris adam.iterations=6 adam.penalty=1 adam.batch_size=16",
    "kmeans": "dataset=iris clustering.max_iter=4",
    "fcm": "dataset=iris clustering.max_iter=4 clustering.m=2",
    "pso_kmeans": "dataset=iris clustering.max_iter=4 pso.particles=2 pso.iterations=2",
}
COMPARED_METRICS = {"fnn_pso": "gbest_loss", "fnn_adam": "train_loss"}


@pytest.mark.parametrize("method", METHOD_OVERRIDES)
def test_run_matches_reference_and_records_backend(target, train, method):
    overrides = f"method={method}", "trials=2", *METHOD_OVERRIDES[method].split()
    results = train(target, "run", *overrides)
    with target.use_reference():
        expected = train(target, "reference", *overrides, "trainer.accelerator=cpu")
    assert results["backend"] == ("torch" if method == "fnn_adam" else target.backend)
    assert results["device"].partition(":")[0] == target.device.type and not results["warnings"]
    actual, expected = (
        run["metrics"][COMPARED_METRICS.get(method, "objective")] for run in (results, expected)
    )
    assert actual["values"] == pytest.approx(expected["values"], rel=1e-4)


@pytest.mark.parametrize(
    "extra_overrides",
    [
        "pso.topology=random pso.inertia=[0.4,0.9]",
        "loss=f1_macro pso.decision=likeliest pso.batch_size=16 pso.memory=true",
        "model._target_=torch.nn.Linear",
        "method=fnn_adam adam.batch_size=16 adam.penalty=1",
    ],
)
def test_resumed_run_equals_uninterrupted_run(target, train, extra_overrides, monkeypatch):
    iteration_count = 6 if target.is_interpreted else 400
    overrides = "dataset=iris", "trials=2", "pso.particles=3", "pso.penalty=1", "model.hidden=[2]"
    overrides += (
        f"pso.iterations={iteration_count}",
        f"adam.iterations={iteration_count}",
        *extra_overrides.split(),
    )
    expected = train(target, "uninterrupted", *overrides)
    training_step = Task.training_step

    def interrupt_third_step(task, step):
        training_step(task, step)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Task, "training_step", interrupt_third_step)
        train(target, "resumed", *overrides)
    assert (
        train(target, "resumed", "resume=resumed", "trust_code=true")["metrics"]
        == expected["metrics"]
    )
