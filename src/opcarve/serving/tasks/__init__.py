"""The routes of the tasks. Each task that has routes in the registry has a module or a folder of its name here.

That defines `SERVICE`, a subclass of `Service` with an endpoint for each of those routes.
"""

from importlib import import_module

from opcarve.common.task_registry import Task
from opcarve.serving.service import Service


def service_class(task: Task) -> type[Service]:
    """Import and return the class that serves the task's builds."""
    service: type[Service] = import_module(f".{task.name}", __name__).SERVICE
    return service
