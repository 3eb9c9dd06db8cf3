"""From the flags' values to a job."""

from typing import Any

import click

from sparkinfer.runner.job import Job, plan, plan_own_task, plan_saved
from sparkinfer.spark.schemas import as_json_schema
from sparkinfer.tasks.catalogue import BY_NAME
from sparkinfer.tasks.rich_text.keep import keep_as_json
from sparkinfer.tasks.translation import Translation


def plan_job(task: str | None, model: str | None, values: dict[str, Any], is_under_way: bool = False) -> Job:
    """Without a task, the one that the model was trained for.

    A job that `is_under_way` was accepted when it began, perhaps by a release that refused less.
    """
    if task is None:
        assert model is not None
        return plan_own_task(model, values)
    task_type = BY_NAME[task]
    options = {name: value for name, value in values.items() if name in task_type.keywords.__annotations__}
    arguments = {name: value for name, value in values.items() if name not in options}
    if keep := [*arguments.pop("keep", ()), *arguments.pop("keep_pattern", ())]:
        arguments["keep"] = keep_as_json(keep)
    if "schema" in arguments:
        arguments["schema"] = as_json_schema(arguments["schema"])
    job = (plan_saved if is_under_way else plan)(task_type, model, options, **arguments)
    if task_type is Translation and 1 not in map(len, job.task().signatures):
        raise click.ClickException("This model reads several languages. Name the text's with --source-lang.")
    return job
