from divnorm.fitting.problem import builtin_models as usual_models  # noqa: F401  # SHIM
