"""The tasks that a recipe can name as task.name."""

from haltwise.tasks.arrays import Arrays
from haltwise.tasks.base import Task
from haltwise.tasks.classification import Classification
from haltwise.tasks.file_task import FileTask
from haltwise.tasks.mano import Mano
from haltwise.tasks.parity import Parity
from haltwise.tasks.text import Text
from haltwise.utils.config import Registry

TASKS = Registry[Task]("name", [Mano, Parity, FileTask, Text, Classification, Arrays])
