"""The packet network model: queues, ECN, PFC, DCQCN and HPCC, as in SimAI's ns-3."""
