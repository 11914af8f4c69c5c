"""Answers each message with its process id and the text in capitals. "finish" ends its task."""

import os

from pymesos import Executor, MesosExecutorDriver, decode_data, encode_data


class Shouter(Executor):
    def launchTask(self, driver, task):
        self.task_id = task["task_id"]
        driver.sendStatusUpdate({"task_id": self.task_id, "state": "TASK_RUNNING"})

    def frameworkMessage(self, driver, message):
        text = decode_data(message).decode()
        if text == "finish":
            driver.sendStatusUpdate({"task_id": self.task_id, "state": "TASK_FINISHED"})
        else:
            driver.sendFrameworkMessage(encode_data(f"{os.getpid()} {text.upper()}".encode()))


MesosExecutorDriver(Shouter()).run()
