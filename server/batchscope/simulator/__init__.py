"""A simulated GPU that sleeps for the step time that `plan` predicts. Does not import torch."""
