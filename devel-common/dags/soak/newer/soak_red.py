"""The Airflow Dag of the soak's red team."""

from webhooks_devel.soak.parts import of_team

dag = of_team("red")
