def unchanged(values):
    return values
