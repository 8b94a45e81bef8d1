// What Unity asks of a package, tried on Mono. Each line that it prints is a name and a number.
using System;
using System.Linq;
using System.Threading;
using Peerloom;
using Peerloom.Streams;

public class Lifetime : MarshalByRefObject
{
    static Node Open(string[] arguments) => new Node(new NodeOptions
    {
        Network = arguments[0], Home = arguments[1], Build = arguments[2], Sidecar = arguments[3], Consent = true,
    });

    public void PlayAndLeaveOpen(string[] arguments) =>
        Open(arguments).Begin(MovesSample.Stream).Record(new MovesSample { Turn = -1, Action = 1 });

    static long BytesAllocatedByFrames(Node node)
    {
        var episode = node.Begin(KindsSample.Stream);
        var model = node.Follow("bot", "pair", "scaled");
        var sample = new KindsSample { Flag = true, I8 = -3, U16 = 9, F64 = 0.1, Grid = new byte[4], Note = "猫" };
        long before = 0;
        for (int frame = -10; frame < 1000; frame++)
        {
            if (frame == 0) before = GC.GetAllocatedBytesForCurrentThread();
            sample.U64 = node.Status.Samples;
            episode.Record(sample);
            if (model.Poll()) before = GC.GetAllocatedBytesForCurrentThread();
        }
        return GC.GetAllocatedBytesForCurrentThread() - before;
    }

    static int Refusals(Node node) => new[] { "a\0b", "\ud800", null }.Count(note =>
    {
        try { node.Begin(KindsSample.Stream).Record(new Values().Add("note", note)); }
        catch (PeerloomException error) { return error.Message.Contains("note"); }
        return false;
    });

    static void CloseUnderThreads(Node node)
    {
        var started = new CountdownEvent(3);
        var threads = Enumerable.Range(0, 3).Select(_ => new Thread(() =>
        {
            var episode = node.Begin(KindsSample.Stream);
            started.Signal();
            while (episode.Record(new KindsSample { Flag = true }) == Result.Ok) Thread.Yield();
        })).ToList();
        threads.ForEach(thread => thread.Start());
        started.Wait();
        node.Close(0);
        threads.ForEach(thread => thread.Join());
    }

    static void Main(string[] arguments)
    {
        var domain = AppDomain.CreateDomain("scripts");
        var game = (Lifetime)domain.CreateInstanceAndUnwrap(typeof(Lifetime).Assembly.FullName, "Lifetime");
        game.PlayAndLeaveOpen(arguments);
        AppDomain.Unload(domain);

        var node = Open(arguments);
        Console.WriteLine("allocated " + BytesAllocatedByFrames(node));
        Console.WriteLine("samples " + node.Status.Samples);
        Console.WriteLine("refusals " + Refusals(node));
        Console.WriteLine("flush " + (int)node.Flush(120000));
        CloseUnderThreads(node);
        Console.WriteLine("flush_when_closed " + (int)node.Flush());
    }
}
