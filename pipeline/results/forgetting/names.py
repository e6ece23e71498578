from pipeline.store.names import SHORTEST_UNMARKED as SHORTEST_UNMARKED
from pipeline.store.names import Names as Names
