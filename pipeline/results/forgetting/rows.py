from pipeline.store.erasure import without as without
