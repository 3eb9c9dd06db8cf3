"""From the flags' values to a job."""

from typing import Any

import click

from sparkinfer.runner.job import Job, plan, plan_own_task
from sparkinfer.tasks.catalogue import BY_NAME


def plan_job(task: str | None, model: str, values: dict[str, Any]) -> Job:
    """Without a task, the one that the model was trained for."""
    if task is None:
        return plan_own_task(model, values)
    task_type = BY_NAME[task]
    options = {name: value for name, value in values.items() if name in task_type.keywords.__annotations__}
    job = plan(task_type, model, options, **{n: value for n, value in values.items() if n not in options})
    if 1 not in map(len, job.task().signatures):
        raise click.ClickException("This model reads several languages. Name the text's with --source-lang.")
    return job
