#if UNITY_5_3_OR_NEWER
using UnityEngine;

namespace Peerloom
{
    /// <summary>Closes every node when the game quits, when play mode ends, and before the editor reloads scripts.</summary>
    internal static class UnityLifetime
    {
        [RuntimeInitializeOnLoadMethod(RuntimeInitializeLoadType.SubsystemRegistration)]
        static void OnPlay()
        {
            Application.quitting -= Node.CloseAll; // With domain reloading off, the last play's handler is still there.
            Application.quitting += Node.CloseAll;
        }

#if UNITY_EDITOR
        [UnityEditor.InitializeOnLoadMethod]
        static void OnLoad()
        {
            UnityEditor.AssemblyReloadEvents.beforeAssemblyReload += Node.CloseAll;
            UnityEditor.EditorApplication.quitting += Node.CloseAll;
        }
#endif
    }
}
#endif
