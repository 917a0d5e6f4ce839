"""The papers that hjbkit grows from, reproduced with its public interface."""
