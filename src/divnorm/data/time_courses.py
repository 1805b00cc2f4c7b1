# ruff: noqa  # SHIM
from divnorm.data.recordings import TimeCourses as TimeCourses  # noqa: F401  # SHIM
from divnorm.data.recordings import read_time_courses as read_time_courses  # noqa: F401  # SHIM
