"""Answers each message with its own name and the text in capitals. "finish" ends its task."""

import uuid

from pymesos import Executor, MesosExecutorDriver, decode_data, encode_data

NAME = uuid.uuid4().hex


class Shouter(Executor):
    def launchTask(self, driver, task):
        self.task_id = task["task_id"]
        driver.sendStatusUpdate({"task_id": self.task_id, "state": "TASK_RUNNING"})

    def frameworkMessage(self, driver, message):
        text = decode_data(message).decode()
        if text == "finish":
            driver.sendStatusUpdate({"task_id": self.task_id, "state": "TASK_FINISHED"})
        else:
            driver.sendFrameworkMessage(encode_data(f"{NAME} {text.upper()}".encode()))


MesosExecutorDriver(Shouter()).run()
