import asyncio
import threading

from castiron._server.slots import Slots


def test_a_backlog_lets_the_server_see_that_its_client_has_left():
    is_made, taken = threading.Event(), []

    def work():
        yield from range(100)
        is_made.set()

    async def answer():
        with Slots(1, 0).admit() as ticket:
            async for item in ticket.run([work()]):
                taken.append(item)
                is_made.wait()
                if item == 10:
                    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    async def serve():
        await asyncio.wait([asyncio.create_task(answer())])

    asyncio.run(serve())
    assert taken == list(range(11))
