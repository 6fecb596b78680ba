"""A loop whose tasks say which pass they are in, and which result they see."""

from airflow.sdk import DAG, task, task_group

from webhooks_devel import marks


@task
def double(*, loop):
    marks.leave("counting_loop", ["double", loop.index, loop.previous])
    return 2 * (loop.previous or 1)


def is_enough(*, loop):
    marks.leave("counting_loop", ["gate", loop.index, loop.result])
    return loop.result >= 4


with DAG("counting_loop"):

    @task_group
    def count():
        double()

    count.loop(max_iterations=5, until=is_enough)
