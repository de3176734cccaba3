"""Questions asked of many runs, each beside its report and plot."""
