//! Token budgets, KV block tables, prefix cache and preemption.
