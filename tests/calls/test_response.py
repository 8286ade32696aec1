from meshtrace.calls.response import Response
from meshtrace.protocols import routes
from tests.support.canned_engine import Answer
from tests.support.exchanges import stream

MS = 1_000_000
ROUTE = routes.ROUTES["/chat/completions"]


def test_reads_that_share_one_reading_of_the_clock_all_arrived_before_the_consumer_s_pause():
    answer = Answer(stream(5))
    response, pieces = Response(ROUTE, 200, answer.content_type), answer.pieces()
    late_ns = [900 * MS] * (len(pieces) - 1)
    response.add([MS, *late_ns], [100 * MS, *late_ns], pieces)
    response.frames.finish()
    assert (response.pauses, response.frames.last_token_ns) == ([(100 * MS, 900 * MS)], 100 * MS)
