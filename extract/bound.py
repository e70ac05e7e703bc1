def peak_lower_bound(best, context):
    return 0
