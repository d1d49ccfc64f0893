"""The front end, as ES modules without a build step. ``live_main.js`` and ``report_main.js`` are its entry points."""
