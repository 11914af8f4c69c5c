"""Who is offered what: fairness, quota, declared demand and lending."""
