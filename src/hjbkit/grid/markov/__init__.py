"""The Markov chain of one fixed policy: its linear system, its classes and its occupation."""
